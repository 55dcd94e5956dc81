"""One failure mode per file. `whydiff.diagnosis.driver` lists them in the order in which they run."""
