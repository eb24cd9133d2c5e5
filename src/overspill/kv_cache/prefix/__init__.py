"""The prefix cache, and the tiers (host memory, disk, another engine) to which its entries are transferred."""
