"""M3GNet, its derivatives and MatterSim's files."""
