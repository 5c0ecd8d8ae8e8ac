"""From a step to the rows of its batch, by arithmetic alone: no data is read here."""
