"""How the simulator reports a broken hardware rule."""


class ContractError(RuntimeError):
    """A call that an Ascend device would refuse, answer wrongly or hang on."""

    def __init__(self, rule: str, source: str) -> None:
        super().__init__(rule, source)
        self.rule = rule
        self.source = source

    def __str__(self) -> str:
        return f"Ascend contract broken: {self.rule} (source: {self.source})"


# If this is a list, `report` appends errors to it instead of raising, so preflight finds them all.
collected: list[ContractError] | None = None


def report(error: ContractError) -> None:
    if collected is None:
        raise error
    collected.append(error)


def require(condition: object, rule: str, source: str) -> None:
    if not condition:
        report(ContractError(rule, source))
