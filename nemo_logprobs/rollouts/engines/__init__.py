"""The samplers, behind one interface. Each imports its own library when it is first used."""
