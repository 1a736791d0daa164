"""The two papers' studies: what slots hold (`explain`), knowledge probes (`probes`), and pruning (`pruning`)."""
