"""What every engine shares: requests and their options, results, and the codec of the signatures."""
