"""From a parsed model to its design, which is remembered if no row had a say in it."""

from typing import Any

from fastols.data.columns.numbers import is_numeric
from fastols.data.columns.text import TextOptions
from fastols.spec.formula.design import Design, make_design
from fastols.spec.formula.learning import Survey, learn
from fastols.spec.formula.parse import Parsed

_MOST_DESIGNS, _MOST_NAMES = 64, 200
_known: dict[Any, Design] = {}


def design_for(parsed: Parsed, text: TextOptions, survey: Survey) -> Design:
    """Check the columns' types, learn what the model needs from the rows, and lay it out."""
    source, names = survey.source, parsed.columns()
    source.check_names(names)
    kinds = [tuple(source.types(name)) for name in names]
    key = parsed, text, *kinds
    if (design := _known.get(key)) is None:
        learnt = learn(parsed, text, survey)
        design = make_design(parsed, source.types, learnt)
        is_fixed = not (learnt.levels or learnt.moments) and all(
            is_numeric(own[0]) for own in kinds
        )
        if is_fixed and len(design.terms) + len(design.targets) <= _MOST_NAMES:
            if len(_known) >= _MOST_DESIGNS:
                _known.clear()
            _known[key] = design
    return design
