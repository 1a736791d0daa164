"""Figures published by Dong et al. 2022. None of them is measured here. Rates are percentages, as in the paper."""

from typing import Any

from calinet_peft import Fact

# Table 1: each fact's verdict by rank, and its CKA.
RANK_AND_CKA = {
    Fact("Germany", "P47", "Czech Republic"): (False, 4.45),
    Fact("India", "P463", "UN"): (False, 2.27),
    Fact("Frederick", "P19", "Berlin"): (False, 3.52),
    Fact("Adi Shankara", "P140", "Hindu"): (True, 0.98),
}

# Table 3, by model, facts and method: parameters, false rate, Ori, Adv and LM perplexity, EM and F1.
CALIBRATION: dict[tuple[str, int, str], tuple[Any, ...]] = {
    ("t5-base", 100, "unedited"): ("0", 48.10, 87.21, 219.18, 89.21, 0.63, 7.48),
    ("t5-base", 100, "plain"): ("0.1M", 17.09, 1.22, ">1000", 54.45, 81.65, 84.58),
    ("t5-base", 100, "continued"): ("220M", 13.29, 1.15, ">1000", 116.52, 87.34, 89.85),
    ("t5-base", 1000, "unedited"): ("0", 51.34, 90.61, 208.90, 60.64, 0.94, 6.51),
    ("t5-base", 1000, "plain"): ("0.5M", 18.30, 1.26, ">1000", 46.71, 71.18, 73.48),
    ("t5-base", 1000, "continued"): ("220M", 18.23, 1.28, ">1000", 139.96, 78.15, 80.35),
    ("t5-large", 100, "unedited"): ("0", 46.20, 34.36, 116.38, 92.52, 2.53, 7.23),
    ("t5-large", 100, "plain"): ("0.5M", 15.19, 1.30, ">1000", 44.21, 81.65, 85.11),
    ("t5-large", 100, "continued"): ("770M", 14.56, 1.21, ">1000", 477.24, 87.97, 90.49),
    ("t5-large", 1000, "unedited"): ("0", 45.04, 31.44, 93.77, 58.78, 2.48, 6.86),
    ("t5-large", 1000, "plain"): ("1.0M", 20.84, 1.32, ">1000", 43.04, 70.84, 72.92),
    ("t5-large", 1000, "continued"): ("770M", 17.16, 1.28, ">1000", 154.52, 78.22, 80.57),
}

# Table 4: EM and F1, by facts and slots.
SLOTS = {
    (100, 16): (72.16, 76.33),
    (100, 64): (81.65, 84.58),
    (100, 256): (82.91, 85.74),
    (100, 1024): (82.91, 85.43),
    (100, 3072): (83.54, 86.48),
    (1000, 16): (17.63, 21.00),
    (1000, 64): (50.87, 53.65),
    (1000, 256): (71.18, 73.48),
    (1000, 1024): (72.92, 75.21),
    (1000, 3072): (73.12, 75.80),
}

# Figure 4: the EM at those sizes for which the text or Table 3 gives one.
SCALE = {10: "100%", 100: "81.65%", 1000: "71.18%", 5000: "over 60%"}

# Limitations: the fall in the false rate. The text does not say whether it is in points or relative.
REPLACEMENT_FALL = 35.61

# Table 5: EM and F1 on the calibrated questions, on the others, and on all.
QUESTIONS = {
    ("webquestions", "unedited"): (0.00, 7.95, 32.41, 38.24, 29.94, 35.93),
    ("webquestions", "continued"): (8.46, 14.27, 32.72, 38.58, 30.88, 36.73),
    ("webquestions", "plain"): (10.77, 18.34, 31.65, 37.57, 30.06, 36.11),
    ("triviaqa", "unedited"): (0.00, 14.01, 23.53, 29.75, 21.63, 28.47),
    ("triviaqa", "continued"): (6.91, 20.18, 22.35, 28.65, 21.09, 27.96),
    ("triviaqa", "plain"): (6.78, 18.72, 23.02, 29.64, 21.70, 28.74),
}
