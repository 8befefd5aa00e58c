"""Errors that allow for unequal variances: HC0 to HC3."""

import numpy as np

from fastols.engine import projecting
from fastols.fitting.models import Models, positive
from fastols.fitting.passes import Pass, Visit
from fastols.inference.covariance.base import Covariance
from fastols.inference.covariance.meats import Meats, Terms
from fastols_kernels.layout import Flags, Floats

LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}


class Heteroscedastic(Covariance):
    """M = Σ sᵢ sᵢ' / (1 - hᵢ)ᵖ, over rows i with scores s and leverages h.

    The power p is 0 for HC0 and HC1, 1 for HC2 and 2 for HC3. HC1 has the correction
    n / df_resid. See MacKinnon and White (1985).
    """

    kinds = name_prefixes = tuple(LEVERAGE_POWERS)

    def accumulate(self, second: Pass, meats: Meats) -> None:
        def visit_part(visit: Visit) -> Terms:
            fitted = second.fitted(visit)
            sums, tallies = projecting.row_meats(fitted, LEVERAGE_POWERS[self.kind])
            second.note(visit, tallies)
            is_whole, is_partial = second.split(visit.part, visit.models)
            meats.set_whole(visit, is_whole, fitted.whiteners, sums)
            return Terms(visit.models[is_partial], sums[is_partial])

        for _, visits in second.chunks():
            for terms in second.run(visit_part, visits):
                meats.add(terms)

    def correction(self, models: Models, counts: Floats) -> Floats | None:
        return models.n / positive(models.df_resid) if self.kind == "HC1" else None

    @classmethod
    def reasons_for_nulls(cls, models: Models) -> dict[str, Flags]:
        assert models.robust
        reason = (
            "a row has leverage 1, so nothing shows its variance. Find it with diagnostics(), or "
            "use cov='HC1'"
        )
        return {reason: np.isnan(models.robust.meats[:, 0])}
