"""The parts of the codec for trees, whose front is `ferrule._api.trees`."""
