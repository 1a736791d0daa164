"""Make a merged model ready for llama.cpp and Ollama."""
