package redis

import (
	"context"
	"fmt"
	"time"

	goredis "github.com/redis/go-redis/v9"
)

// maxReplicaWait is short so that a connection is not tied up for long. The Guard tries again.
const maxReplicaWait = time.Second

// doReplicated runs a command on key, and fails unless enough replicas have what
// its answer rests on.
//
// WAIT covers only the writes of its own connection. A command that is sent again
// finds its record in place and writes nothing, so a marker is written in between:
// a replica that has the marker has everything before it.
func (s *Store) doReplicated(ctx context.Context, key string, command []any) (any, error) {
	var node goredis.Cmdable = s.client
	if cluster, ok := s.client.(*goredis.ClusterClient); ok {
		primary, err := cluster.MasterForKey(ctx, key)
		if err != nil {
			return nil, err
		}
		node = primary
	}
	wait := maxReplicaWait
	if deadline, ok := ctx.Deadline(); ok {
		wait = max(min(wait, time.Until(deadline)/2), 1) // in time to name the cause; 0 is for ever
	}

	pipe := node.Pipeline()
	answer := pipe.Do(ctx, command...)
	marker := pipe.Do(ctx, "eval", markScript, 1, beside(key)+"w")
	acks := pipe.Do(ctx, "wait", s.minReplicas, millis(wait))
	if _, err := pipe.Exec(ctx); err != nil && !isNil(err) {
		return nil, err
	}
	if err := marker.Err(); err != nil {
		return nil, err
	}
	count, err := acks.Int()
	if err != nil {
		return nil, err
	}
	if count < s.minReplicas {
		return nil, fmt.Errorf("%d replicas confirmed in time, and min_replicas is %d", count, s.minReplicas)
	}
	return answer.Result()
}
