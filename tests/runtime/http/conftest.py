"""One model of each kind, and one live server for each, for the tests that leave them as they were."""

import pytest

import s1rt
from tests.support.servers import serving


@pytest.fixture(scope="module", autouse=True)
def no_settings():
    with pytest.MonkeyPatch.context() as patch:
        for name in (
            "S1RT_API_KEY",
            "S1RT_API_KEYS",
            "VELA2_API_KEY",
            "VELA2_MODEL_NAME",
            "VELA2_NOUL_CALIBRATION",
        ):
            patch.delenv(name, raising=False)
        patch.setenv("no_proxy", "*")  # other projects' clients must reach the loopback server directly
        yield


def _fixtures(bundle):
    @pytest.fixture(scope="module")
    def model(request):
        with s1rt.load(request.getfixturevalue(bundle).folder, "cpu") as loaded:
            yield loaded

    @pytest.fixture(scope="module")
    def client(request):
        with serving(s1rt.create_app(request.getfixturevalue(f"{request.fixturename}_model"))) as live:
            yield live

    return model, client


vela_model, vela = _fixtures("vela_bundle")
text_model, text = _fixtures("cua_text_bundle")
multimodal_model, multimodal = _fixtures("cua_image_bundle")
