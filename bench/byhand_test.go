package bench

import (
	"context"
	"crypto/sha256"
	"errors"
	"time"

	goredis "github.com/redis/go-redis/v9"
)

var errInFlightOrAnother = errors.New("in flight, or another request")

// answerOnce is what a hand-written middleware does on Redis. It claims a key, and stores the answer after a hash
// of the request. It renews no lease, encrypts nothing and keeps no headers.
func answerOnce(ctx context.Context, client *goredis.Client, key string, request []byte, work func() ([]byte, error)) (answer []byte, isReplay bool, err error) {
	hash := sha256.Sum256(request)
	me := owner()
	won, err := client.SetNX(ctx, key, me, ttl).Result()
	if err != nil {
		return nil, false, err
	}
	if !won {
		stored, err := client.Get(ctx, key).Bytes()
		if err != nil {
			return nil, false, err
		}
		if len(stored) < len(hash) || [sha256.Size]byte(stored) != hash {
			return nil, false, errInFlightOrAnother
		}
		return stored[len(hash):], true, nil
	}
	answer, err = work()
	if err != nil {
		return nil, false, errors.Join(err, client.Del(ctx, key).Err())
	}
	recorded := recordScript.Run(ctx, client, []string{key}, me, append(hash[:], answer...), (24 * time.Hour).Milliseconds())
	return answer, false, expect(recorded.Bool())
}

// A repeat says whether a benchmark's calls are on fresh keys, or all on one key that is done.
type repeat string

const (
	first  repeat = "first"
	replay repeat = "replay"
)

// addAs adds a contender whose calls are first calls or replays.
func (f *field) addAs(kind repeat, name string, send call) {
	if kind == first {
		f.add(name, send)
		return
	}
	f.reset = nil
	must(f.b, send(f.b.Context(), "done"))
	f.add(name, func(ctx context.Context, _ string) error { return send(ctx, "done") })
}
