"""The allow-list of hosts that D may connect to, since clients supply P's address."""

from __future__ import annotations

import ipaddress
import re
from typing import TYPE_CHECKING

import httpx

from vllm_ascend_mtp.config.refusals import refuse

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_SETTING = "prefill_hosts"
_NAME = re.compile(r"([\w-]+\.)*[a-z][\w-]*", re.I)


class PrefillHosts:
    """Names, addresses and networks. A name is compared as it is written, and never resolved."""

    def __init__(self, config: VllmConfig) -> None:
        listed = config.kv_transfer_config.get_from_extra_config(_SETTING, None)
        self._allows_all = listed is None
        self._names: set[str] = set()
        self._networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        remedy = 'List names, addresses or networks, like ["10.0.0.7", "10.1.0.0/16"]'
        if listed is not None and not (isinstance(listed, list) and listed):
            refuse(f"{_SETTING} is {listed!r}", remedy)
        for entry in listed or ():
            if isinstance(entry, str) and _NAME.fullmatch(entry):
                self._names.add(entry.lower())
                continue
            try:
                self._networks.append(ipaddress.ip_network(str(entry)))
            except ValueError as error:
                refuse(f"{_SETTING} holds {entry!r} ({error})", remedy)

    def fault(self, url: str) -> str | None:
        if self._allows_all or self._allows(url):
            return None
        return f"the host of {url!r} is not among the decode server's {_SETTING}"

    def _allows(self, url: str) -> bool:
        try:
            host = httpx.URL(url).host  # Parse it as the HTTP client will.
            return host in self._names or any(
                ipaddress.ip_address(host) in at for at in self._networks
            )
        except (httpx.InvalidURL, ValueError):
            return False
