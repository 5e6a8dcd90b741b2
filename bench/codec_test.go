package bench

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"encoding/gob"
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"net/netip"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
)

// A plainLine has about 100 bytes of JSON, and so have the other kinds of line.
type plainLine struct {
	SKU   string   `json:"sku"`
	Name  string   `json:"name"`
	Cents int64    `json:"cents"`
	Rate  float64  `json:"rate"`
	Tags  []string `json:"tags"`
}

type datedLine struct {
	SKU       string
	Cents     int64
	Paid, Due time.Time
}

// A bookedLine has a MarshalJSON and a MarshalText among its fields.
type bookedLine struct {
	SKU, Name string
	Count     int
	Cents     *big.Int
	Client    netip.Addr
}

type envelope[T any] struct {
	Status string `json:"status"`
	Data   T      `json:"data"`
}

func plainLineAt(i int) plainLine {
	return plainLine{fmt.Sprintf("sku-%06d", i), "A book about distributed systems", int64(1000 + i), 0.19, []string{"new", "gift"}}
}

func datedLineAt(i int) datedLine {
	paid := time.Unix(1_800_000_000+int64(i), 0).In(time.FixedZone("CET", 3600))
	return datedLine{fmt.Sprintf("sku-%06d", i), int64(1000 + i), paid, paid.AddDate(0, 1, 0)}
}

func bookedLineAt(i int) bookedLine {
	client := netip.AddrFrom4([4]byte{192, 0, 2, byte(i)})
	return bookedLine{fmt.Sprintf("sku-%06d", i), "A book about systems", 2, big.NewInt(int64(1000 + i)), client}
}

// linesOf returns an order with about size bytes of JSON.
func linesOf[T any](size int, lineAt func(int) T) envelope[[]T] {
	lines := make([]T, size/100)
	for i := range lines {
		lines[i] = lineAt(i)
	}
	return envelope[[]T]{"paid", lines}
}

// readAs returns the JSON of an order of about size bytes, decoded into a T.
func readAs[T any](b *testing.B, size int) (value T) {
	data, err := json.Marshal(linesOf(size, plainLineAt))
	must(b, err)
	must(b, json.Unmarshal(data, &value))
	return value
}

// BenchmarkRedisResult times a first call and a replay for each kind of result, beside the same encoding by hand.
func BenchmarkRedisResult(b *testing.B) {
	f := onRedis(b)
	plain := resultStore{f, f.guard, jsonCodec{}}
	key := make([]byte, 32)
	encrypted := resultStore{f, storetest.Open(b, "redis://"+f.server.Addr, dedup.WithEncryption(key)), newSealedJSON(b, key)}
	custom := resultStore{f, storetest.Open(b, "redis://"+f.server.Addr, dedup.WithCodec(gobCodec{})), gobCodec{}}

	compareResult(b, plain, "any/400KB", envelope[any]{"paid", linesOf(400_000, plainLineAt)})
	compareResult(b, plain, "map/10KB", readAs[map[string]any](b, 10_000))
	compareResult(b, plain, "struct/200B", linesOf(200, plainLineAt))
	compareResult(b, plain, "struct/100KB", linesOf(100_000, plainLineAt))
	compareResult(b, plain, "times/100KB", linesOf(100_000, datedLineAt))
	compareResult(b, plain, "marshalers/100KB", linesOf(100_000, bookedLineAt))
	compareResult(b, plain, "RawMessage/100KB", readAs[envelope[json.RawMessage]](b, 100_000))
	compareResult(b, custom, "gob/100KB", linesOf(100_000, plainLineAt))
	compareResult(b, encrypted, "encrypted/200B", linesOf(200, plainLineAt))
	compareResult(b, encrypted, "encrypted/100KB", linesOf(100_000, plainLineAt))
}

// A resultStore has a Guard, and the codec that does the same job by hand.
type resultStore struct {
	redis  *redisField
	guard  *dedup.Guard
	byHand dedup.Codec
}

func compareResult[T any](b *testing.B, s resultStore, name string, value T) {
	client := s.redis.client
	byHand := func(ctx context.Context, key string) (ran bool, err error) {
		me := owner()
		won, err := client.SetNX(ctx, key, me, ttl).Result()
		if err != nil {
			return false, err
		}
		if !won {
			stored, err := client.Get(ctx, key).Bytes()
			return false, errors.Join(err, s.byHand.Unmarshal(stored, new(T)))
		}
		data, err := s.byHand.Marshal(value)
		if err != nil {
			return false, err
		}
		return true, expect(recordScript.Run(ctx, client, []string{key}, me, data, ttl.Milliseconds()).Bool())
	}
	do := func(ctx context.Context, key string) (ran bool, err error) {
		r, err := dedup.Do(ctx, s.guard, key, func(context.Context) (T, error) { return value, nil })
		return r.Ran, errors.Join(err, r.RecordErr)
	}
	s.redis.compareFirstAndRetry(b, name, byHand, do)
}

// A keyedWork does its work the first time that it gets a key, and reports whether it did.
type keyedWork func(ctx context.Context, key string) (ran bool, err error)

func (w keyedWork) first(ctx context.Context, key string) error { return expect(w(ctx, key)) }

// retryOf does the work for key, and returns a call that asks for it again.
func (w keyedWork) retryOf(b *testing.B, key string) call {
	must(b, w.first(b.Context(), key))
	return func(ctx context.Context, _ string) error {
		ran, err := w(ctx, key)
		return expect(!ran, err)
	}
}

// compareFirstAndRetry has one caller, since encoding costs the same however many there are.
func (f *redisField) compareFirstAndRetry(b *testing.B, name string, byHand, ours keyedWork) {
	b.Run(name+"/first", func(b *testing.B) {
		first := field{b: b, reset: f.reset, mostCallers: 1}
		first.add("by hand", byHand.first)
		first.add("Do", ours.first)
		first.compare()
	})
	b.Run(name+"/retry", func(b *testing.B) {
		f.reset()
		retry := field{b: b, mostCallers: 1}
		retry.add("by hand", byHand.retryOf(b, "done"))
		retry.add("Do", ours.retryOf(b, "done"))
		retry.compare()
	})
}

// BenchmarkRedisInput times a task that has an input and no steps.
func BenchmarkRedisInput(b *testing.B) {
	f := onRedis(b)
	compareInput(b, f, "struct/200B", linesOf(200, plainLineAt))
	compareInput(b, f, "struct/16KB", linesOf(16_000, plainLineAt))
	compareInput(b, f, "struct/56KB", linesOf(56_000, plainLineAt))
	compareInput(b, f, "marshalers/16KB", linesOf(16_000, bookedLineAt))
	compareInput(b, f, "map/16KB", readAs[map[string]any](b, 16_000))
}

// compareInput's hand-written way stores the input, takes a lock, gives the work the input as
// stored, and records the result. Its retry compares the stored bytes, and reads the result.
func compareInput[T any](b *testing.B, f *redisField, name string, in T) {
	byHand := func(ctx context.Context, key string) (ran bool, err error) {
		data, err := json.Marshal(in)
		if err != nil {
			return false, err
		}
		isNew, err := f.client.SetNX(ctx, key+":input", data, ttl).Result()
		if err != nil {
			return false, err
		}
		if !isNew {
			stored, err := f.client.MGet(ctx, key+":input", key).Result()
			return false, expect(err == nil && stored[0] == string(data), err)
		}
		me := owner()
		if err := expect(f.client.SetNX(ctx, key, me, ttl).Result()); err != nil {
			return false, err
		}
		if err := json.Unmarshal(data, new(T)); err != nil {
			return false, err
		}
		return true, expect(recordScript.Run(ctx, f.client, []string{key}, me, receipt, ttl.Milliseconds()).Bool())
	}
	task, err := dedup.NewTask(f.guard, name, func(context.Context, T) (string, error) { return receipt, nil })
	must(b, err)
	f.compareFirstAndRetry(b, name, byHand, func(ctx context.Context, key string) (ran bool, err error) {
		r, err := task.Do(ctx, key, in)
		return r.Ran, err
	})
}

type jsonCodec struct{}

func (jsonCodec) Marshal(v any) ([]byte, error)      { return json.Marshal(v) }
func (jsonCodec) Unmarshal(data []byte, v any) error { return json.Unmarshal(data, v) }

type gobCodec struct{}

func (gobCodec) Marshal(v any) ([]byte, error) {
	var data bytes.Buffer
	err := gob.NewEncoder(&data).Encode(v)
	return data.Bytes(), err
}

func (gobCodec) Unmarshal(data []byte, v any) error {
	return gob.NewDecoder(bytes.NewReader(data)).Decode(v)
}

// sealedJSON is JSON under AES-GCM, with one key for all records.
type sealedJSON struct{ aead cipher.AEAD }

func newSealedJSON(b *testing.B, key []byte) sealedJSON {
	block, err := aes.NewCipher(key)
	must(b, err)
	aead, err := cipher.NewGCMWithRandomNonce(block)
	must(b, err)
	return sealedJSON{aead}
}

func (c sealedJSON) Marshal(v any) ([]byte, error) {
	data, err := json.Marshal(v)
	return c.aead.Seal(nil, nil, data, nil), err
}

func (c sealedJSON) Unmarshal(sealed []byte, v any) error {
	data, err := c.aead.Open(nil, nil, sealed, nil)
	return errors.Join(err, json.Unmarshal(data, v))
}
