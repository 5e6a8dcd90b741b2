package etcd

import (
	"context"
	"errors"
	"sync/atomic"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// members sends all calls through one client, and moves to the next when a call
// fails. One client for all endpoints would take them in turn, and a frozen
// member would soon have every caller waiting for it.
type members struct {
	clients []*clientv3.Client
	turn    atomic.Uint32
	closed  atomic.Bool
}

func ask[T any](ctx context.Context, m *members, call func(context.Context, *clientv3.Client) (T, error)) (reply T, err error) {
	if m.closed.Load() {
		return reply, errClosed
	}
	turn := m.turn.Load()
	// A member that is cut off from the leader then refuses at once.
	reply, err = call(clientv3.WithRequireLeader(ctx), m.clients[turn%uint32(len(m.clients))])
	if err != nil && !errors.Is(err, context.Canceled) {
		m.turn.CompareAndSwap(turn, turn+1)
	}
	return reply, err
}
