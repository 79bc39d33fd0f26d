# ORPO on an ungated 8B model in 4-bit, for Kaggle's two T4s. Every field is described in docs/config.md.
model: Qwen/Qwen3-8B
data: HuggingFaceH4/ultrafeedback_binarized
split: train_prefs[:4000]
method: orpo
quantization: 4bit
max_length: 2048
batch_size: 16
