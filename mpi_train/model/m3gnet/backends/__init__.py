"""M3GNet on a tape of hand-differentiated steps. It must equal the plain model."""
