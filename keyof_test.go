package dedup_test

import (
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/dedup/dedup"
)

type (
	// money gets its methods from big.Int, and those know nothing of the currency.
	money struct {
		*big.Int
		Currency string
	}
	moneyIn[C any] struct {
		big.Int
		Currency C
	}

	// These have the shape of money, and a method of their own.
	spelledMoney          money
	spelledMoneyIn[C any] moneyIn[C]

	// code's method is small enough to be inlined into those that are promoted from it.
	code struct{ text []byte }

	level int

	cachedCode struct {
		code
		text string
		hash *int
	}
	request struct {
		ID   int `dedup:"id"`
		seen map[*account]bool
	}
)

func (m spelledMoney) MarshalText() ([]byte, error) {
	if m.Currency == "USD" {
		return m.Int.MarshalText()
	}
	return fmt.Append(nil, m.Int, " ", m.Currency), nil
}

func (m *spelledMoneyIn[C]) MarshalText() ([]byte, error) {
	return fmt.Append(nil, &m.Int, " ", m.Currency), nil
}

func (c code) MarshalText() ([]byte, error)  { return c.text, nil }
func (l level) MarshalText() ([]byte, error) { return fmt.Append(nil, "level ", int(l)), nil }

type panicsInText struct{}

func (panicsInText) MarshalText() ([]byte, error) { panic("no text") }

func TestKeyOfRefusesToPassOverAField(t *testing.T) {
	hundred := big.NewInt(100)
	usd := money{hundred, "USD"}
	type anyText struct{ encoding.TextMarshaler }
	cycle := &anyText{}
	cycle.TextMarshaler = cycle

	for name, c := range map[string]struct {
		v     any
		cause string
	}{
		"beside an embedded pointer": {tagged(usd), "leaves out the field Currency"},
		"also while it is empty":     {tagged(money{Int: hundred}), "leaves out the field Currency"},
		"in a generic type":          {tagged(moneyIn[string]{*hundred, "USD"}), "leaves out the field Currency"},
		"in a list":                  {tagged([]any{&usd}), "leaves out the field Currency"},
		"in a map's key":             {tagged(map[money]int{usd: 1}), "leaves out the field Currency"},
		"two levels down":            {tagged(struct{ *money }{&usd}), "leaves out the field Currency"},
		"in an embedded interface":   {tagged(anyText{usd}), "leaves out the field Currency"},
		"that is unexported": {tagged(struct {
			code
			region string
		}{region: "eu"}), "leaves out the field region"},
		"that is unexported, and no string": {tagged(struct {
			code
			region int
		}{region: 1}), "leaves out the field region"},
		"with the advice that keeps the key first": {tagged(usd), "Currency; tag that field `dedup:\"-\"`"},
		"in the keys of an unexported map":         {request{seen: map[*account]bool{{1}: true}}, "field seen: its elements have tags; tag it `dedup:\"-\"`"},
		"that is embedded too": {tagged(struct {
			money
			level
		}{money: usd}), "leaves out the field money"},
		"in the keys of an untagged map": {struct {
			ID     int `dedup:"id"`
			Nested struct{ Payees map[account]bool }
		}{}, "field Payees: its elements have tags"},
		"behind a nil pointer":   {tagged(struct{ *netip.Addr }{}), "MarshalText panicked"},
		"behind a nil interface": {tagged(anyText{}), "MarshalText panicked"},
		"whose method panics":    {tagged(panicsInText{}), "MarshalText panicked: no text"},
		"that embeds itself":     {tagged(cycle), "cyclic"},
	} {
		t.Run(name, func(t *testing.T) {
			if key, err := dedup.KeyOf("p", c.v); !errors.Is(err, dedup.ErrInvalid) || !strings.Contains(err.Error(), c.cause) {
				t.Errorf("KeyOf = %q, %v; want ErrInvalid with %q", key, err, c.cause)
			}
		})
	}
}

// payees has tags only where KeyOf does not read them, so its method counts.
type payees struct{ set map[account]bool }

func (p payees) MarshalText() ([]byte, error) { return fmt.Append(nil, p.set), nil }

// These keys are in users' stores.
func TestKeyOfUsesAMethodThatSeesEveryField(t *testing.T) {
	hundred := big.NewInt(100)
	for _, c := range []struct {
		v    any
		text string
	}{
		{spelledMoney{hundred, "USD"}, "100"},
		{spelledMoney{hundred, "EUR"}, "100 EUR"},
		{spelledMoneyIn[string]{*hundred, "EUR"}, "100 EUR"},
		{struct{ *spelledMoney }{&spelledMoney{hundred, "EUR"}}, "100 EUR"},
		{struct{ *big.Int }{hundred}, "100"},
		{struct{ *big.Int }{}, "<nil>"},
		{struct{ level }{3}, "level 3"},
		{struct{ encoding.TextMarshaler }{hundred}, "100"},
		{cachedCode{code{[]byte("A1")}, "", nil}, "A1"},
		{cachedCode{code: code{[]byte("A1")}, text: "A1"}, "A1"},
		{payees{map[account]bool{{1}: true}}, "map[{1}:true]"},
		{struct {
			code
			Note   string `dedup:"-"`
			marker struct{}
			_      int
		}{code: code{[]byte("A1")}}, "A1"},
	} {
		if got, want := keyOf(t, tagged(c.v)), dedup.Key("p", "v", "s"+c.text); got != want {
			t.Errorf("the key of %#v is %q, want %q", c.v, got, want)
		}
	}
}

func TestKeyOfPassesOverAnEmptyUnexportedSet(t *testing.T) {
	for _, seen := range []map[*account]bool{nil, {}} {
		if got, want := keyOf(t, request{1, seen}), dedup.Key("p", "id", "n1"); got != want {
			t.Errorf("the key is %q, want %q", got, want)
		}
	}
}

func TestKeyOfNeverTakesOneCurrencyForAnother(t *testing.T) {
	shapes := []func(currency string) any{
		func(c string) any { return money{big.NewInt(100), c} },
		func(c string) any { return &moneyIn[string]{Currency: c} },
		func(c string) any { return spelledMoney{big.NewInt(100), c} },
		func(c string) any { return struct{ money }{money{Currency: c}} },
		func(c string) any {
			return struct {
				*time.Time
				Currency string
			}{Currency: c}
		},
	}
	wrappers := []func(any) any{
		func(v any) any { return &v },
		func(v any) any { return []any{1, v} },
		func(v any) any { return map[string]any{"price": v} },
		func(v any) any { return map[*any]bool{&v: true} },
		func(v any) any { return tagged(v) },
		func(v any) any {
			if m, ok := v.(encoding.TextMarshaler); ok {
				return struct{ encoding.TextMarshaler }{m}
			}
			return v
		},
	}
	rapid.Check(t, func(t *rapid.T) {
		shape := rapid.SampledFrom(shapes).Draw(t, "shape")
		usd, eur := shape("USD"), shape("EUR")
		for _, wrap := range rapid.SliceOfN(rapid.SampledFrom(wrappers), 0, 4).Draw(t, "wrappers") {
			usd, eur = wrap(usd), wrap(eur)
		}
		usdKey, usdErr := dedup.KeyOf("p", tagged(usd))
		eurKey, eurErr := dedup.KeyOf("p", tagged(eur))
		refused := errors.Is(usdErr, dedup.ErrInvalid) && errors.Is(eurErr, dedup.ErrInvalid)
		if apart := usdErr == nil && eurErr == nil && usdKey != eurKey; !apart && !refused {
			t.Fatalf("USD gives %q, %v, and EUR gives %q, %v", usdKey, usdErr, eurKey, eurErr)
		}
	})
}

type (
	dollars int64
	euros   int64
	// pounds has a method, which KeyOf does not call on a number.
	pounds    int64
	yen       struct{ *big.Int }
	country   string
	blocklist []string
	deadline  struct{ time.Time }
)

func (p pounds) MarshalText() ([]byte, error) { return fmt.Append(nil, int64(p), " GBP"), nil }

func TestKeyOfRefusesATypeThatTheKeyWouldNotShow(t *testing.T) {
	for name, c := range map[string]struct{ v, culprit any }{
		"a number":                  {tagged[any](dollars(100)), dollars(0)},
		"with a MarshalText":        {tagged[encoding.TextMarshaler](pounds(100)), pounds(0)},
		"with a promoted one":       {tagged[any](yen{big.NewInt(100)}), yen{}},
		"behind a pointer":          {tagged[any](new(euros(100))), euros(0)},
		"in a list of interfaces":   {tagged([]any{1, euros(100)}), euros(0)},
		"in a list in an interface": {tagged[any]([]euros{100}), euros(0)},
		"in a map in an interface":  {tagged[any](map[string]euros{"a": 100}), euros(0)},
		"as the key of such a map":  {tagged[any](map[country]int{"NL": 1}), country("")},
		"as an interface key":       {tagged(map[any]int{country("NL"): 1}), country("")},
		"a list":                    {tagged[any](blocklist{"ann"}), blocklist{}},
		"a time":                    {tagged[any](namedTime{}), namedTime{}},
		"an embedded time":          {tagged[any](deadline{}), deadline{}},
	} {
		t.Run(name, func(t *testing.T) {
			cause := fmt.Sprintf("would not show the type %T", c.culprit)
			if key, err := dedup.KeyOf("p", c.v); !errors.Is(err, dedup.ErrInvalid) || !strings.Contains(err.Error(), cause) {
				t.Errorf("KeyOf = %q, %v; want ErrInvalid with %q", key, err, cause)
			}
		})
	}
}

// These keys are in users' stores.
func TestKeyOfKeepsTheKeysOfOtherTypes(t *testing.T) {
	for _, c := range []struct {
		v       any
		encoded string
	}{
		{tagged(dollars(100)), "n100"},
		{tagged(pounds(100)), "n100"},
		{tagged([]euros{100}), "l4:n100,"},
		{tagged[any](int64(100)), "n100"},
		{tagged[any]([]byte("a")), "sa"},
		{tagged[any](map[string]any{"a": json.Number("1")}), "m2:sa,2:s1,"},
		{tagged[any](json.RawMessage("1")), "s1"},
		{tagged[any](time.Microsecond), "n1000"},
		{tagged[any](time.Unix(0, 0)), "t1970-01-01T00:00:00Z"},
		{tagged[any](netip.IPv6Loopback()), "s::1"},
		{tagged[any](net.IPv6loopback), "s::1"},
		{tagged[any](&spelledMoney{big.NewInt(100), "EUR"}), "s100 EUR"},
		{tagged[any](tagged(dollars(100))), "m1:v,4:n100,"},
	} {
		if got, want := keyOf(t, c.v), dedup.Key("p", "v", c.encoded); got != want {
			t.Errorf("the key of %#v is %q, want %q", c.v, got, want)
		}
	}
}

func TestKeyOfKeepsTheFieldsOfNestedStructsApart(t *testing.T) {
	type item struct {
		SKU string `dedup:"sku"`
	}
	type line struct {
		Count int  `dedup:"count"`
		Item  item `dedup:"item"`
	}
	type order struct {
		Lines []line `dedup:"lines"`
	}
	encoded := func(count, sku string) string {
		return "m" + dedup.Key("count", "n"+count, "item", "m"+dedup.Key("sku", "s"+sku))
	}
	want := dedup.Key("pay", "lines", "l"+dedup.Key(encoded("1", "a"), encoded("2", "b")))
	got, err := dedup.KeyOf("pay", order{[]line{{1, item{"a"}}, {2, item{"b"}}}})
	if got != want || err != nil {
		t.Errorf("KeyOf = %q, %v, want %q", got, err, want)
	}
}
