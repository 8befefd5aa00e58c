"""Made-up weekly sales for many stores, each with its own response to price and promotion."""

import numpy as np
import pyarrow as pa

FORMULA = "units ~ price + promo + temperature + footfall + rival_price"
WEEKS = 50


def store_sales(n_stores: int, seed: int) -> pa.Table:
    """Give `WEEKS` rows for each store, in order of store."""
    rng = np.random.default_rng(seed)
    shape, per_store = (n_stores, WEEKS), (n_stores, 1)
    season = 10 * np.sin(np.linspace(0, 2 * np.pi, WEEKS))
    columns = {
        "price": (rng.uniform(8, 12, per_store) + rng.normal(0, 1, shape)).round(2),
        "promo": rng.random(shape) < 0.3,
        "temperature": (15 + season + rng.normal(0, 3, shape)).round(1),
        "footfall": rng.poisson(2000, shape),
        "rival_price": rng.normal(10, 1, shape).round(2),
    }
    effects = {
        "price": (-12, 3),
        "promo": (40, 10),
        "temperature": (0.8, 0.5),
        "footfall": (0.1, 0.02),
        "rival_price": (5, 2),
    }
    units = rng.normal(200, 30, per_store) + rng.normal(0, 10, shape)
    for name, (mean, spread) in effects.items():
        units += rng.normal(mean, spread, per_store) * columns[name]
    stores = np.repeat(np.arange(1, n_stores + 1), WEEKS)
    return pa.table(
        {
            "store": stores,
            **{name: values.ravel() for name, values in columns.items()},
            "units": units.round().ravel(),
        }
    )
