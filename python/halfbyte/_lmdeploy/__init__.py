"""lmdeploy's offline API. Each argument is honoured, or says once that it changes nothing, or is refused by name."""
