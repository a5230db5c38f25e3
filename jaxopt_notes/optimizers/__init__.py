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
    nadamw,
    radam,
    swats,
    yogi,
)
from jaxopt_notes.optimizers.adam_variants import adan, ademamix, adopt, prodigy
from jaxopt_notes.optimizers.automatic import auto
from jaxopt_notes.optimizers.averaged import (
    schedule_free,
    schedule_free_adamw,
    schedule_free_sgd,
    svrg,
)
from jaxopt_notes.optimizers.classic import adadelta, adagrad, rmsprop, sgd
from jaxopt_notes.optimizers.large_batch import adafactor, lamb, lars, novograd
from jaxopt_notes.optimizers.matrix_methods import galore, kl_shampoo, muon, normuon, shampoo, soap
from jaxopt_notes.optimizers.second_order import sophia
from jaxopt_notes.optimizers.wrapping import cautious, lookahead, sam

__all__ = [
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "adan",
    "ademamix",
    "adopt",
    "amsgrad",
    "auto",
    "cautious",
    "galore",
    "kl_shampoo",
    "lamb",
    "laprop",
    "lars",
    "like_torch",
    "lion",
    "lookahead",
    "muon",
    "nadam",
    "nadamw",
    "normuon",
    "novograd",
    "prodigy",
    "radam",
    "rmsprop",
    "sam",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_sgd",
    "sgd",
    "shampoo",
    "soap",
    "sophia",
    "svrg",
    "swats",
    "yogi",
]
