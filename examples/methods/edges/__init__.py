"""A network with a second head, which learns where two classes meet.

    rangeseg train -c small -d DATA --network examples/methods/edges/network.py:EdgeNet \
        --set network.args.width=24
"""
