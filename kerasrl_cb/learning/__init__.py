"""From batches to updates: experience, the learner and its optimizer."""
