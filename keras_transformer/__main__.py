from keras_transformer.cli.main import main

main()
