package redis

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	goredis "github.com/redis/go-redis/v9"

	"github.com/dedup/dedup/internal/record"
)

// This file moves the records that have a TTL into the index: those from before the server began to evict,
// and those of an earlier release. That reads the name of every key, so one process does it for all.

const (
	scanPage  = 1000
	scanPause = 10 * time.Millisecond
	scanLease = 10 * time.Second

	// scanNow is a notice whose time is over. A notice has the Unix time of the next scan, and the seconds of rest before it.
	scanNow = "0 0"
	// An earlier release may still be writing. So the rest starts short, and doubles with each scan that
	// finds nothing. It is also at least restPerScan times the scan's own length.
	minRest     = 10 * time.Second
	maxRest     = 24 * time.Hour
	restPerScan = 10

	// The ZREM lets the script write on a full server.
	protectScript = clock + `local ttl = call('PTTL', KEYS[1])
if ttl < 0 then return 0 end
call('ZREM', KEYS[2], '')
call('ZADD', KEYS[2], now + ttl, KEYS[1])
return call('PERSIST', KEYS[1])`
)

// A scan goes through the keys of one namespace.
type scan struct {
	*namespace
	lock     string
	lastRest time.Duration
	hasFound atomic.Bool
}

// protectIfDue takes the reply to a GET of the namespace's notice.
func (n *namespace) protectIfDue(ctx context.Context, notice any) {
	s := n.store
	text, _ := notice.(string)
	var due, rest int64
	_, _ = fmt.Sscan(text, &due, &rest) // any other notice makes a scan due
	if time.Now().Unix() < due {
		return
	}
	if notice == nil {
		s.client.Do(ctx, "set", n.notice(), scanNow, "nx")
	}
	scan := &scan{namespace: n, lock: n.prefix + "protecting", lastRest: time.Duration(rest) * time.Second}
	if s.client.Do(ctx, "set", scan.lock, "1", "nx", "px", millis(scanLease)).Val() == "OK" {
		go scan.run(s.background)
	}
}

// run leaves a failure to whoever takes the lock next, unless this user lacks a right.
func (sc *scan) run(ctx context.Context) {
	s, began := sc.store, time.Now()
	var err error
	if s.cluster == nil {
		err = sc.protect(ctx, s.client)
	} else {
		err = s.cluster.ForEachMaster(ctx, func(ctx context.Context, node *goredis.Client) error { return sc.protect(ctx, node) })
	}
	if err != nil && !isWithheld(err) && !isForbidden(err) {
		return
	}
	rest := max(minRest, restPerScan*time.Since(began))
	if !sc.hasFound.Load() {
		rest = max(rest, min(2*sc.lastRest, maxRest))
	}
	s.client.Set(ctx, sc.notice(), fmt.Sprint(time.Now().Add(rest).Unix(), int64(rest.Seconds())), 0)
	s.client.Del(ctx, sc.lock)
}

func (sc *scan) protect(ctx context.Context, server goredis.Cmdable) error {
	s := sc.store
	for cursor := uint64(0); ; {
		keys, next, err := server.Scan(ctx, cursor, sc.prefix+"?:*", scanPage).Result()
		if err != nil {
			return err
		}
		commands := [][]any{{"set", sc.lock, "1", "px", millis(scanLease)}}
		for _, key := range keys {
			if record.IsStored(key) {
				commands = append(commands, []any{"eval", protectScript, 2, key, s.indexOf(key)})
			}
		}
		for _, reply := range s.runAll(ctx, commands)[1:] {
			if err, failed := reply.(error); failed {
				return err
			}
			if reply == int64(1) {
				sc.hasFound.Store(true)
			}
		}
		cursor = next
		if cursor == 0 || !sleep(ctx, scanPause) {
			return ctx.Err()
		}
	}
}
