"""What `reprieve.pytorch.framework` offers to adapters. They import it only from there."""
