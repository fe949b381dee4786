"""verify."""


def verify() -> None:
    raise NotImplementedError


run_verification = verify
