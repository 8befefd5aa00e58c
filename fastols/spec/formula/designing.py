"""From a parsed model to its design, which is remembered if no row had a say in it."""

from collections.abc import Sequence
from typing import Any

from fastols.data.columns.text import TextOptions, is_text
from fastols.data.sources.panel import panel_of
from fastols.spec.formula.design import Design, make_design
from fastols.spec.formula.learning import learn
from fastols.spec.formula.learnt import Learnt
from fastols.spec.formula.parse import Parsed
from fastols.spec.formula.survey import Survey

_MOST_DESIGNS, _MOST_NAMES = 64, 200
_known: dict[Any, Design] = {}


def design_for(
    parsed: Parsed,
    text: TextOptions,
    survey: Survey,
    other_names: Sequence[str],
    earlier: Learnt | None = None,
) -> Design:
    """Learn what the model needs from the rows, and lay it out. The arguments are `learn`'s."""
    source, names = survey.source, [*parsed.columns(), *other_names]
    source.check_names(names)
    key = parsed, text, *other_names, *(tuple(source.types(name)) for name in names)
    if earlier or (design := _known.get(key)) is None:
        learnt = learn(parsed, text, survey, other_names, earlier)
        design = make_design(parsed, learnt)
        has_text = any(is_text(source.types(name)[0]) for name in parsed.columns())
        has_learnt = (
            learnt.levels or learnt.moments or learnt.quantiles or learnt.sizes or panel_of(source)
        )
        is_fixed = not (earlier or has_learnt or has_text)
        if is_fixed and len(design.terms) + len(design.targets) <= _MOST_NAMES:
            if len(_known) >= _MOST_DESIGNS:
                _known.clear()
            _known[key] = design
    return design
