"""The two step ids that mean the same in every job. Higher ones are steps inside the job."""

EXTERN = 0  # lives as long as the job, on each of its nodes
PRIMARY = 1  # the step that the job starts with, and whose result is the job's
