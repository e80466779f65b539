"""A pool of caches that several servers share, on Mooncake's store."""
