"""The service thread, on which everything that happens once per connection runs."""
