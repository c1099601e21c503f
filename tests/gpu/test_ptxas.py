import pytest

from fd_backends_gpu.ptxas import warn_of_old_ptxas

VARIABLES = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")


@pytest.fixture
def ptxas(tmp_path, monkeypatch):
    """Makes Triton find a ptxas of the given release through the given variables."""

    def install(release, *variables):
        for variable in variables:
            path = tmp_path / f"{variable}-{release}"
            path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V0'\n")
            path.chmod(0o755)
            monkeypatch.setenv(variable, str(path))

    return install


@pytest.mark.parametrize(
    ("capability", "release", "warned"),
    [
        ((9, 0), "12.8", True),
        ((9, 0), "13.2", True),
        ((9, 0), "13.3", False),
        ((9, 0), "13.10", False),
        ((8, 0), "12.8", False),
        ((10, 0), "12.8", False),
    ],
)
def test_only_hopper_with_an_old_ptxas_is_warned(ptxas, caplog, capability, release, warned):
    ptxas(release, *VARIABLES)
    warn_of_old_ptxas(capability)
    assert (f"Triton uses ptxas {release}" in caplog.text) is warned


def test_setting_the_variable_that_the_warning_names_ends_it(ptxas, caplog):
    ptxas("12.8", *VARIABLES)
    warn_of_old_ptxas((9, 0))
    [named] = [variable for variable in VARIABLES if variable in caplog.text.split()]
    caplog.clear()
    ptxas("13.4", named)
    warn_of_old_ptxas((9, 0))
    assert not caplog.records
