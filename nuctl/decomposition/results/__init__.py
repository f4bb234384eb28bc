"""The bands of a decomposition: their aggregation from toys, and their tables, figures and file."""
