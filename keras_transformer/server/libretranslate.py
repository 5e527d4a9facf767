"""LibreTranslate's API."""

from aiohttp import web

from keras_transformer.server.handling import Workers
from keras_transformer.server.keys import Keys
from keras_transformer.server.service import Service


def routes(service: Service, workers: Workers, keys: Keys) -> list[web.RouteDef]:
    return []
