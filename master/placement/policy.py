"""What a placement policy is."""

from master.placement.cluster import SHARE, Cluster, Floats
from master.placement.values import Demand


class Policy:
    """It only ranks. The filters decide what fits."""

    def scores(self, cluster: Cluster, demand: Demand, nodes: slice) -> Floats:
        """A finite score for each node; the highest wins, and among equals the first."""
        raise NotImplementedError

    def card_scores(self, cluster: Cluster, demand: Demand, node: int) -> Floats:
        """The same for the cards of the node that won. By default the fullest, which keeps others whole."""
        return -cluster.card_free[SHARE, :, node]
