package bench

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
)

// These keep the compiler from dropping the work that is timed.
var (
	builtKey    string
	builtHash   [sha256.Size]byte
	builtOption dedup.CallOption
)

// compareBuilders times pure computation, of which one call is too short for the harness.
func compareBuilders(b *testing.B, name, byHandName string, byHand, ours func() error) {
	const repeats = 100
	repeated := func(build func() error) call {
		return func(context.Context, string) (err error) {
			for i := 0; i < repeats && err == nil; i++ {
				err = build()
			}
			return err
		}
	}
	b.Run(name, func(b *testing.B) {
		f := field{b: b, mostCallers: 1}
		f.add(fmt.Sprint(repeats, " × ", byHandName), repeated(byHand))
		f.add(fmt.Sprint(repeats, " × dedup"), repeated(ours))
		f.compare()
	})
}

func BenchmarkKey(b *testing.B) {
	for _, count := range []int{3, 30} {
		parts := slices.Repeat([]string{"account-1234567"}, count)
		compareBuilders(b, fmt.Sprint(count, "parts"), "strings.Join", func() error {
			builtKey = strings.Join(parts, ":")
			return nil
		}, func() error {
			builtKey = dedup.Key(parts...)
			return nil
		})
	}
}

type keyedLine struct {
	SKU   string `dedup:"sku"`
	Count int    `dedup:"count"`
}

type keyedOrder struct {
	Account string      `dedup:"account"`
	Number  int64       `dedup:"number"`
	Day     time.Time   `dedup:"day"`
	Lines   []keyedLine `dedup:"lines"`
	Note    string      `json:"-"`
}

// BenchmarkKeyOf has json.Marshal as its yardstick, which is the usual way to make an unambiguous key of a struct.
func BenchmarkKeyOf(b *testing.B) {
	for _, count := range []int{0, 20} {
		order := keyedOrder{"account-1234567", 42, time.Unix(1_800_000_000, 0), slices.Repeat([]keyedLine{{"sku-000001", 2}}, count), "gift"}
		compareBuilders(b, fmt.Sprint(count, "lines"), "json.Marshal", func() error {
			data, err := json.Marshal(order)
			builtKey = "pay:" + string(data)
			return err
		}, func() (err error) {
			builtKey, err = dedup.KeyOf("pay", order)
			return err
		})
	}
}

func BenchmarkFingerprint(b *testing.B) {
	for _, size := range []int{200, 100_000} {
		body := make([]byte, size)
		compareBuilders(b, fmt.Sprint(size, "B"), "sha256.Sum256", func() error {
			builtHash = sha256.Sum256(body)
			return nil
		}, func() error {
			builtOption = dedup.Fingerprint(body)
			return nil
		})
	}
}
