"""The model families, by the names that bundles give them."""

from typing import Any

from s1rt.runtime.errors import BundleError
from s1rt.runtime.families.classifier.config import write_settings as write_classifier_settings
from s1rt.runtime.families.classifier.model import ClassifierModel
from s1rt.runtime.families.classifier.planner import ClassifierPlanner
from s1rt.runtime.families.classifier.samples import samples as classifier_samples
from s1rt.runtime.families.contract import Family
from s1rt.runtime.families.cua.api import CuaApi
from s1rt.runtime.families.cua.config import write_settings as write_cua_settings
from s1rt.runtime.families.cua.planner import CuaPlanner
from s1rt.runtime.families.cua.samples import samples as cua_samples
from s1rt.runtime.families.decider.config import DeciderOptions
from s1rt.runtime.families.decider.config import write_settings as write_decider_settings
from s1rt.runtime.families.decider.model import DeciderApi, DeciderModel
from s1rt.runtime.families.decider.planner import DeciderPlanner
from s1rt.runtime.families.decider.samples import samples as decider_samples
from s1rt.runtime.families.laya.config import write_settings as write_laya_settings
from s1rt.runtime.families.laya.planner import LayaPlanner
from s1rt.runtime.families.laya.planner import samples as laya_samples
from s1rt.runtime.families.vela.model import VelaModel
from s1rt.runtime.families.vela.planner import VelaApi, VelaOptions, VelaPlanner
from s1rt.runtime.families.vela.samples import samples as vela_samples
from s1rt.runtime.families.vela.settings import write_settings as write_vela_settings
from s1rt.runtime.plan import Planner

VELA = Family(
    name="vela",
    planner=VelaPlanner,
    samples=vela_samples,
    make_api=VelaApi,
    make_model=VelaModel,
    options=VelaOptions,
    variables={"VELA2_NOUL_CALIBRATION": "noul_calibration"},
    frozen_options={"noul_calibration": False},
    write_settings=write_vela_settings,
)
CUA = Family(
    name="cua-s1",
    planner=CuaPlanner,
    samples=cua_samples,
    make_api=CuaApi,
    variables=VELA.variables,  # it has no such option, but the digest in its batch journals includes this
    write_settings=write_cua_settings,
)
DECIDER = Family(
    name="decider",
    planner=DeciderPlanner,
    samples=decider_samples,
    make_api=DeciderApi,
    make_model=DeciderModel,
    options=DeciderOptions,
    variables={"DECIDER_TEMPERATURE": "temperature", "DECIDER_MAX_STATE_TOKENS": "max_state_tokens"},
    # Rounding would turn the least error in a number into a whole step of its last digit.
    frozen_options={"rounded": False, "environment": False},
    write_settings=write_decider_settings,
)
CLASSIFIER = Family(
    name="classifier",
    planner=ClassifierPlanner,
    samples=classifier_samples,
    make_model=ClassifierModel,
    write_settings=write_classifier_settings,
)
LAYA = Family(name="laya", planner=LayaPlanner, samples=laya_samples, write_settings=write_laya_settings)
FAMILIES: tuple[Family[Any], ...] = (VELA, CUA, DECIDER, CLASSIFIER, LAYA)


def family_named(name: str) -> Family[Any]:
    for family in FAMILIES:
        if family.name == name:
            return family
    raise BundleError(f"This s1rt does not know the model family {name!r}. Upgrade s1rt.")


def family_of(planner: Planner) -> Family[Any]:
    return next(family for family in FAMILIES if isinstance(planner, family.planner))
