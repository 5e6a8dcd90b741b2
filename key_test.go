package dedup_test

import (
	"errors"
	"math"
	"math/big"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/dedup/dedup"
)

func TestDistinctPartsGiveDistinctKeys(t *testing.T) {
	// All lists of up to three parts, each of up to two characters that the encoding uses.
	parts, lists := []string{""}, [][]string{nil}
	for _, a := range "01:," {
		parts = append(parts, string(a))
		for _, b := range "01:," {
			parts = append(parts, string(a)+string(b))
		}
	}
	seen := map[string][]string{}
	for i := 0; i < len(lists); i++ {
		key := dedup.Key(lists[i]...)
		if other, taken := seen[key]; taken {
			t.Fatalf("%q and %q both give %q", other, lists[i], key)
		}
		seen[key] = lists[i]
		for _, part := range parts {
			if len(lists[i]) < 3 {
				lists = append(lists, append(slices.Clone(lists[i]), part))
			}
		}
	}
}

type field[T any] struct {
	Value T `dedup:"v"`
}

func tagged[T any](value T) field[T] { return field[T]{value} }

type (
	contact struct {
		Phone string `dedup:"phone"`
		Note  string
	}
	account struct {
		ID int `dedup:"id"`
	}
	transfer struct {
		From account `dedup:"from"`
		To   account `dedup:"to"`
	}
	node struct {
		Next *node `dedup:"next"`
	}
	namedTime time.Time
)

func keyOf(t interface{ Fatalf(string, ...any) }, v any) string {
	key, err := dedup.KeyOf("p", v)
	if err != nil {
		t.Fatalf("%v", err)
	}
	return key
}

// The values in a group are one request, and no two groups are.
func TestKeyOfGroups(t *testing.T) {
	noon, one := time.Date(2026, 1, 2, 12, 0, 0, 0, time.UTC), 1
	elsewhere := noon.In(time.FixedZone("", 8*3600))
	seen := map[string]any{}
	for _, group := range [][]any{
		{
			struct {
				Phone string `dedup:"phone"`
				ID    int    `dedup:"id"`
			}{"1", 2},
			&struct {
				Renamed uint8  `dedup:"id"`
				Phone   string `dedup:"phone"`
				Other   any
			}{2, "1", make(chan int)},
			struct {
				contact
				Body any
			}{contact{Phone: "1"}, &account{2}},
			struct {
				contact
				*account
			}{contact{"1", "ignored"}, &account{2}},
			struct {
				Deep    struct{ Contact *contact }
				Account account
				Absent  *transfer
				Skipped account `dedup:"-"`
			}{Deep: struct{ Contact *contact }{&contact{Phone: "1"}}, Account: account{2}},
		},
		{transfer{account{1}, account{2}}},
		{transfer{account{2}, account{1}}},
		{tagged(noon), tagged(elsewhere), tagged(&elsewhere), tagged(namedTime(elsewhere)), tagged(struct{ time.Time }{elsewhere})},
		{tagged(noon.Add(1))},
		{tagged(1), tagged(&one), tagged(any(1.0)), tagged(uint64(1))},
		{tagged("1"), tagged([]byte("1")), tagged([1]byte{'1'}), tagged(*big.NewInt(1))},
		{tagged(0), tagged(math.Copysign(0, -1))},
		{tagged(0.1), tagged(float32(0.1))},
		{tagged(int64(9007199254740992))},
		{tagged(int64(9007199254740993))},
		{tagged((*int)(nil)), tagged(any(nil)), tagged(struct{ *time.Time }{})},
		{tagged("")},
		{tagged(false)},
		{tagged([]int(nil)), tagged([]int{})},
		{tagged([]int{1, 2}), tagged([2]int8{1, 2})},
		{tagged([]int{2, 1})},
		{tagged([]account{{1}, {2}})},
		{tagged(map[string]int{"a": 1, "b": 2, "c": 3}), tagged(map[string]any{"c": 3.0, "b": 2, "a": &one})},
		{tagged(netip.MustParseAddr("::1")), tagged("::1")},
	} {
		key := keyOf(t, group[0])
		if other, taken := seen[key]; taken {
			t.Errorf("%#v and %#v both give %q", other, group[0], key)
		}
		seen[key] = group[0]
		for _, v := range group[1:] {
			if got := keyOf(t, v); got != key {
				t.Errorf("%#v gives %q, but %#v gives %q", v, got, group[0], key)
			}
		}
	}
}

func TestKeyOfTellsValuesApart(t *testing.T) {
	type request struct {
		A string              `dedup:"a"`
		B []string            `dedup:"b"`
		C map[string][]string `dedup:"c"`
	}
	text := rapid.StringMatching(`[s1:,]{0,2}`)
	list := rapid.SliceOfN(text, 1, 2)
	seen := map[string]request{}
	rapid.Check(t, func(t *rapid.T) {
		for range 50 {
			r := request{text.Draw(t, "a"), list.Draw(t, "b"), rapid.MapOfN(text, list, 0, 2).Draw(t, "c")}
			key := keyOf(t, r)
			if other, taken := seen[key]; (taken && !reflect.DeepEqual(other, r)) || key != keyOf(t, &r) {
				t.Fatalf("%q is not the key of %q alone", key, r)
			}
			seen[key] = r
		}
	})
}

func TestKeyOfRefuses(t *testing.T) {
	cycle := &node{}
	cycle.Next = cycle
	for _, c := range []struct {
		v     any
		cause string
	}{
		{nil, "no field is tagged"},
		{"text", "no field is tagged"},
		{struct{ A int }{}, "no field is tagged"},
		{(*contact)(nil), "nil pointers"},
		{struct{ From, To account }{}, `field To: field ID: the name "id" is used twice`},
		{struct{ Deposit, Withdrawal *account }{Deposit: &account{}}, `the name "id" is used twice`},
		{tagged(struct {
			time.Time
			Room string
		}{}), "embeds a time"},
		{struct{ Items []account }{}, "field Items: its elements have tags"},
		{struct{ hidden account }{}, "not exported"},
		{struct {
			A int `dedup:"a,omitempty"`
		}{}, "no options"},
		{tagged(struct{ A int }{}), "no tagged field"},
		{tagged(func() {}), "func()"},
		{tagged(math.NaN()), "NaN"},
		{tagged(map[any]int{1: 1, 1.0: 2}), "same value"},
		{cycle, "cyclic"},
		{tagged(strings.Repeat("x", dedup.MaxKey)), "65536"},
		{tagged(make([]struct{}, 1<<30)), "65536"},
		{tagged(make([]int, 20_000)), "65536"},
	} {
		if key, err := dedup.KeyOf("p", c.v); !errors.Is(err, dedup.ErrInvalid) || !strings.Contains(err.Error(), c.cause) {
			t.Errorf("KeyOf(%T) = %.40q, %v; want ErrInvalid with %q", c.v, key, err, c.cause)
		}
	}
}
