package redis

import (
	"context"
	"net"
	"sync/atomic"

	goredis "github.com/redis/go-redis/v9"
)

// A dialCounter is a hook that notices a client's new connections.
type dialCounter struct {
	dials atomic.Uint64
	// client is nil if it has several pools.
	client *goredis.Client
}

// count returns a number that has grown if the client has connected since the last call.
func (d *dialCounter) count() uint64 {
	if dials := d.dials.Load(); dials > 0 || d.client == nil {
		return dials << 33 // more than any count of misses
	}
	// A client from WithTimeout dials through the hooks of its original, so ours is never called.
	stats := d.client.PoolStats()
	if stats.PipelineStats != nil {
		return uint64(stats.Misses) + uint64(stats.PipelineStats.Misses)
	}
	return uint64(stats.Misses)
}

func (d *dialCounter) DialHook(next goredis.DialHook) goredis.DialHook {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		defer d.dials.Add(1)
		return next(ctx, network, addr)
	}
}

func (*dialCounter) ProcessHook(next goredis.ProcessHook) goredis.ProcessHook { return next }

func (*dialCounter) ProcessPipelineHook(next goredis.ProcessPipelineHook) goredis.ProcessPipelineHook {
	return next
}
