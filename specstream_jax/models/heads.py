"""How devices share heads that come in groups: a KV head with its queries, or a DeltaNet key head with its values."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HeadShare:
    """Each leader has a group of members. A head past the checkpoint's last is padding."""

    all_leaders: int
    all_members: int
    devices: int

    @property
    def copies(self) -> int:
        """With more devices than leaders, several hold the same one and split its group."""
        return max(1, self.devices // self.all_leaders)

    @property
    def leaders(self) -> int:
        """On each device."""
        return -(-self.all_leaders * self.copies // self.devices)

    @property
    def group(self) -> int:
        """The members that a device holds for each of its leaders."""
        return -(-self.all_members // (self.all_leaders * self.copies))

    def leaders_on(self, device: int) -> list[int]:
        return [slot // self.copies for slot in self._slots(device)]

    def members_on(self, device: int) -> list[int]:
        full_group = self.all_members // self.all_leaders
        members = []
        for slot in self._slots(device):
            leader, copy = divmod(slot, self.copies)
            for member in range(copy * self.group, (copy + 1) * self.group):
                members.append(leader * full_group + member if member < full_group else self.all_members)
        return members

    def _slots(self, device: int) -> range:
        return range(device * self.leaders, (device + 1) * self.leaders)
