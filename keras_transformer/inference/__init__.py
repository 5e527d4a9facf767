"""What every engine shares: options and limits, results, and the methods of a translator."""
