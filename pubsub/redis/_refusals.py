"""Redis's error replies, as the same text in every version of redis-py."""

from redis import exceptions

from headrace import BrokerError

_CROSS_SLOT = "on a cluster, topics used in one step need one hash tag, as in {a} and {a}.out"

# Where redis-py has a class for an error, it cuts the code off. 5.3 does so for fewer of these.
_CODES = {
    exceptions.AskError: "ASK",
    exceptions.ClusterCrossSlotError: "CROSSSLOT",
    exceptions.ClusterDownError: "CLUSTERDOWN",
    exceptions.MasterDownError: "MASTERDOWN",
    exceptions.MovedError: "MOVED",
    exceptions.NoPermissionError: "NOPERM",
    exceptions.NoScriptError: "NOSCRIPT",
    exceptions.OutOfMemoryError: "OOM",
    exceptions.ReadOnlyError: "READONLY",
    exceptions.TryAgainError: "TRYAGAIN",
}


class RefusedError(BrokerError):
    """Redis answered a command with an error.

    Attributes:
        reply: The error's text.
        code: Its first word, such as `OOM`.
        denied: Whether an ACL forbids the command.
    """

    def __init__(self, address: str, reply: str) -> None:
        self.reply, self.code = reply, reply.partition(" ")[0]
        advice = _CROSS_SLOT if self.code == "CROSSSLOT" else reply
        super().__init__(f"Redis at {address} refused a command: {advice}")
        self.denied = self.code == "NOPERM"


class LoginError(BrokerError):
    """Redis refused the user name or the password."""

    def __init__(self, address: str) -> None:
        super().__init__(f"Redis at {address} refused the login: check the user name and password")


def text_of(error: exceptions.ResponseError) -> str:
    """The error as Redis wrote it, but for any arguments that it quotes, which may be a login."""
    text = str(error).partition(", with args")[0]
    return f"{code} {text}" if (code := _CODES.get(type(error))) else text


def is_from_replica(text: str) -> bool:
    """Whether the node that said this is not, or no longer, a primary."""
    return text.startswith(("READONLY ", "MASTERDOWN ", "UNBLOCKED force unblock"))


def is_redirection(text: str) -> bool:
    """Whether a cluster's node left the command undone, since its keys have moved or are moving."""
    return text.startswith(("MOVED ", "ASK ", "TRYAGAIN "))
