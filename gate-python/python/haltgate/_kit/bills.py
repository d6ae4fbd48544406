"""Paying for tokens. Every adapter pays through a `Bill`, and releases them only on its Allow."""

from dataclasses import dataclass

from haltgate._native import Permit, Verdict

#: The reasons for the holds that the gate ends by itself.
AUTOMATIC_HOLDS = ("refilling", "syncing")


@dataclass
class Bill:
    """Tokens that a permit has yet to pay for. However often it is retried, each is paid once."""

    permit: Permit
    owed: int = 0
    #: Whether usage counts what is owed as a prompt, and not as output.
    is_prompt: bool = False

    def pay(self, *, one_by_one: bool = False) -> Verdict:
        """Allows only if nothing is owed any more, and the permit allows now. Never blocks.

        The tokens are charged all or none. With `one_by_one`, as many are as the budget covers.
        """
        verdict = self.permit.check()
        while verdict and self.owed:
            tokens = 1 if one_by_one else self.owed
            # Also to zero, since an earlier prompt on this permit may have gone unpaid.
            self.permit.set_prompt(tokens if self.is_prompt else 0)
            if verdict := self.permit.spend(tokens):
                self.owed -= tokens
        return verdict
