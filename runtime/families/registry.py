"""The model families, by the names that bundles give them."""

from typing import Any

from s1rt.runtime.errors import BundleError
from s1rt.runtime.families.classifier.config import write_settings as write_classifier_settings
from s1rt.runtime.families.classifier.model import ClassifierApi, ClassifierModel
from s1rt.runtime.families.classifier.planner import ClassifierPlanner
from s1rt.runtime.families.classifier.samples import samples as classifier_samples
from s1rt.runtime.families.contract import Family
from s1rt.runtime.families.cua.api import CuaApi
from s1rt.runtime.families.cua.planner import CuaPlanner
from s1rt.runtime.families.cua.samples import samples as cua_samples
from s1rt.runtime.families.cua.settings import write_settings as write_cua_settings
from s1rt.runtime.families.decider import options as decider_options
from s1rt.runtime.families.decider.api import DeciderApi
from s1rt.runtime.families.decider.config import write_settings as write_decider_settings
from s1rt.runtime.families.decider.model import DeciderModel
from s1rt.runtime.families.decider.planner import DeciderPlanner
from s1rt.runtime.families.decider.samples import samples as decider_samples
from s1rt.runtime.families.vela.api import VelaApi
from s1rt.runtime.families.vela.model import VelaModel
from s1rt.runtime.families.vela.planner import NOUL_VARIABLE, VelaPlanner
from s1rt.runtime.families.vela.samples import samples as vela_samples
from s1rt.runtime.families.vela.settings import write_settings as write_vela_settings
from s1rt.runtime.requests.refusals import Overflow

VELA = Family(
    name="vela",
    planner=VelaPlanner,
    samples=vela_samples,
    make_api=VelaApi,
    make_model=VelaModel,
    options={"noul_calibration": bool | None, "overflow": Overflow},
    answer_variables=(NOUL_VARIABLE,),
    frozen_options={"noul_calibration": False},
    write_settings=write_vela_settings,
)
CUA = Family(
    name="cua-s1",
    planner=CuaPlanner,
    samples=cua_samples,
    make_api=CuaApi,
    # Cua-S1 ignores it, but the digest in its released batch journals includes it.
    answer_variables=(NOUL_VARIABLE,),
    write_settings=write_cua_settings,
)
DECIDER = Family(
    name="decider",
    planner=DeciderPlanner,
    samples=decider_samples,
    make_api=DeciderApi,
    make_model=DeciderModel,
    options=decider_options.OPTIONS,
    answer_variables=tuple(decider_options.VARIABLES),
    frozen_options=decider_options.FROZEN_OPTIONS,
    write_settings=write_decider_settings,
)
CLASSIFIER = Family(
    name="classifier",
    planner=ClassifierPlanner,
    samples=classifier_samples,
    make_api=ClassifierApi,
    make_model=ClassifierModel,
    options={"overflow": Overflow},
    write_settings=write_classifier_settings,
)
FAMILIES: tuple[Family[Any], ...] = (VELA, CUA, DECIDER, CLASSIFIER)


def family_named(name: str) -> Family[Any]:
    for family in FAMILIES:
        if family.name == name:
            return family
    raise BundleError(f"This s1rt does not know the model family {name!r}. Upgrade s1rt.")
