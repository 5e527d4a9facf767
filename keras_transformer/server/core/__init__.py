"""What every API shares: configuration, versions, batching, limits, API keys and the HTTP port."""
