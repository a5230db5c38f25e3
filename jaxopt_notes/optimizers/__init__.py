"""Optimizers. Each is a recipe of pieces: no ``init`` or ``update`` is written here."""

from jaxopt_notes.optimizers import like_torch
from jaxopt_notes.optimizers.adam_family import (
    adabelief,
    adam,
    adamax,
    adamw,
    amsgrad,
    laprop,
    lion,
    nadam,
    radam,
    swats,
    yogi,
)
from jaxopt_notes.optimizers.averaged import (
    schedule_free,
    schedule_free_adamw,
    schedule_free_sgd,
    svrg,
)
from jaxopt_notes.optimizers.classic import adadelta, adagrad, rmsprop, sgd
from jaxopt_notes.optimizers.second_order import muon, soap, sophia

__all__ = [
    "adabelief",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "amsgrad",
    "laprop",
    "like_torch",
    "lion",
    "muon",
    "nadam",
    "radam",
    "rmsprop",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_sgd",
    "sgd",
    "soap",
    "sophia",
    "svrg",
    "swats",
    "yogi",
]
