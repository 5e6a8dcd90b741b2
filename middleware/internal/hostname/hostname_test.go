package hostname

import "testing"

func TestSpellingsOfOneHostAgree(t *testing.T) {
	for authority, want := range map[string]string{
		"shop.example": "shop.example", "Shop.Example.:443": "shop.example", "localhost:8080": "localhost",
		"": "", "127.0.0.1": "", "192.0.2.7:80": "", "[::1]": "", "[fe80::1%eth0]:80": "", "1.2.3.4.example": "1.2.3.4.example",
	} {
		if got := Of(authority); got != want {
			t.Errorf("the host of %q is %q, and not %q", authority, got, want)
		}
	}
}
