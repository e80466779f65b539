"""What forking and P-MTP save on a page, estimated at HPD-Parsing's real size."""
