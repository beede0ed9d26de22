"""TS-MemCVAE (Zhang, Fang and Zhuang, Proc. SPIE 12506), rebuilt from the paper's prose."""
