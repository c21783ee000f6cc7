"""Statistical tests that compare training recipes and models by their scores.

Which of two recipes is better? This is a study's verdict, and the seed is the unit of replication.

- `seed_comparison`: the test over seeds, with Holm's correction for several contrasts. Start at `compare_arms`.
- `paired_differences`: its input, which is one trimmed mean of score differences per seed.
- `sequential`: its test statistic, an anytime-valid t-test (Lai, 1976; Wang and Ramdas, 2023).
- `power`: the number of seeds that it needs.

Which of several trained models is better? Here the dataset is the unit of replication.

- `sign_test`: the exact sign test of two models, for `tabjepa compare`.
- `elo`: Bradley-Terry ratings with bootstrap intervals, for `tabjepa leaderboard`.
"""
