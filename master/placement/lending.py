"""Where a loan goes, whatever the cluster's policy: to the device with most to spare.

Packing would put every borrower without a floor on one device, and leave the rest of the pool idle.
"""

import numpy as np

from master.placement import filters
from master.placement.cluster import SHARE, Cluster, Floats, Mask
from master.placement.policy import Policy
from master.placement.values import SLOTS, Demand

CROWDING = 10.0  # thousandths of a card for each workload on the node, since use shows only seconds later


def _spare(cluster: Cluster, nodes: slice | int) -> Floats:
    unused = cluster.card_capacity[SHARE, :, nodes] - cluster.card_used[SHARE, :, nodes]
    return np.minimum(cluster.card_free[SHARE, :, nodes], unused)


class Lending(Policy):
    def scores(self, cluster: Cluster, demand: Demand, nodes: slice, fits: Mask) -> Floats:
        usable = filters.usable_cards(cluster, demand, nodes, cluster.room(demand)[1])
        best: Floats = np.where(usable, _spare(cluster, nodes), -np.inf).max(0)
        return best - CROWDING * cluster.reserved[SLOTS, nodes]

    def card_scores(self, cluster: Cluster, demand: Demand, node: int) -> Floats:
        """Alike cards take turns."""
        spare, cards = _spare(cluster, node), len(cluster.shapes[node].cards)
        return spare - (np.arange(len(spare)) - int(cluster.reserved[SLOTS, node])) % cards / cards
