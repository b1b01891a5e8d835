"""Code that only one challenge needs. Nothing here is imported unless a contract selects that challenge."""
