// CHECK-LABEL: @side_by_side
// CHECK: %[[BOTH:.*]] = torch.operator "anychip.rotary"{{.*}} -> !torch.vtensor<[1,3,3,4],f32>
// CHECK: %[[K:.*]] = torch.aten.slice.Tensor %[[BOTH]], {{.*}}, %int2{{.*}}, %int3{{.*}} -> !torch.vtensor<[1,1,3,4],f32>
// CHECK: %[[Q:.*]] = torch.aten.slice.Tensor %[[BOTH]], {{.*}}, %int0{{.*}}, %int2{{.*}} -> !torch.vtensor<[1,2,3,4],f32>
// CHECK-NOT: "anychip.rotary"
// CHECK: "anychip.store_pages"(%[[K]],
// CHECK: "anychip.paged_attention"(%[[Q]],
!all = !torch.vtensor<[1,3,20],f32>
!qc = !torch.vtensor<[1,3,8],f32>
!kc = !torch.vtensor<[1,3,4],f32>
!qr = !torch.vtensor<[1,3,2,4],f32>
!kr = !torch.vtensor<[1,3,1,4],f32>
!q = !torch.vtensor<[1,2,3,4],f32>
!k = !torch.vtensor<[1,1,3,4],f32>
!c = !torch.vtensor<[5,2,1,16,4],f32>
!i = !torch.vtensor<[3],si32>
!s = !torch.vtensor<[1,2],si32>
func.func @side_by_side(%all: !all, %cos: !k, %sin: !k, %cache: !c, %i: !i, %spans: !s) -> !qr {
  %f = torch.constant.float 1.0
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %3 = torch.constant.int 3
  %4 = torch.constant.int 4
  %8 = torch.constant.int 8
  %12 = torch.constant.int 12
  %16 = torch.constant.int 16
  %qs = torch.prim.ListConstruct %1, %3, %2, %4 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %ks = torch.prim.ListConstruct %1, %3, %1, %4 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %order = torch.prim.ListConstruct %0, %2, %1, %3 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %qc = torch.aten.slice.Tensor %all, %2, %0, %8, %1 : !all, !torch.int, !torch.int, !torch.int, !torch.int -> !qc
  %kc = torch.aten.slice.Tensor %all, %2, %8, %12, %1 : !all, !torch.int, !torch.int, !torch.int, !torch.int -> !kc
  %qr = torch.aten.view %qc, %qs : !qc, !torch.list<int> -> !qr
  %kr = torch.aten.view %kc, %ks : !kc, !torch.list<int> -> !kr
  %qh = torch.aten.permute %qr, %order : !qr, !torch.list<int> -> !q
  %kh = torch.aten.permute %kr, %order : !kr, !torch.list<int> -> !k
  %q = torch.operator "anychip.rotary"(%qh, %cos, %sin) : (!q, !k, !k) -> !q
  %k = torch.operator "anychip.rotary"(%kh, %cos, %sin) : (!k, !k, !k) -> !k
  %new = torch.operator "anychip.store_pages"(%k, %k, %cache, %i, %i, %i) : (!k, !k, !c, !i, !i, !i) -> !c
  %r = torch.operator "anychip.paged_attention"(%q, %new, %i, %i, %i, %spans, %f, %0, %f) : (!q, !c, !i, !i, !i, !s, !torch.float, !torch.int, !torch.float) -> !qr
  return %r : !qr
}

// -----
// CHECK-LABEL: @with_a_gap
// CHECK: "anychip.rotary"
// CHECK: "anychip.rotary"
!all = !torch.vtensor<[1,3,20],f32>
!qc = !torch.vtensor<[1,3,8],f32>
!kc = !torch.vtensor<[1,3,4],f32>
!qr = !torch.vtensor<[1,3,2,4],f32>
!kr = !torch.vtensor<[1,3,1,4],f32>
!q = !torch.vtensor<[1,2,3,4],f32>
!k = !torch.vtensor<[1,1,3,4],f32>
!c = !torch.vtensor<[5,2,1,16,4],f32>
!i = !torch.vtensor<[3],si32>
!s = !torch.vtensor<[1,2],si32>
func.func @with_a_gap(%all: !all, %cos: !k, %sin: !k, %cache: !c, %i: !i, %spans: !s) -> !qr {
  %f = torch.constant.float 1.0
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %3 = torch.constant.int 3
  %4 = torch.constant.int 4
  %8 = torch.constant.int 8
  %12 = torch.constant.int 12
  %16 = torch.constant.int 16
  %qs = torch.prim.ListConstruct %1, %3, %2, %4 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %ks = torch.prim.ListConstruct %1, %3, %1, %4 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %order = torch.prim.ListConstruct %0, %2, %1, %3 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %qc = torch.aten.slice.Tensor %all, %2, %0, %8, %1 : !all, !torch.int, !torch.int, !torch.int, !torch.int -> !qc
  %kc = torch.aten.slice.Tensor %all, %2, %12, %16, %1 : !all, !torch.int, !torch.int, !torch.int, !torch.int -> !kc
  %qr = torch.aten.view %qc, %qs : !qc, !torch.list<int> -> !qr
  %kr = torch.aten.view %kc, %ks : !kc, !torch.list<int> -> !kr
  %qh = torch.aten.permute %qr, %order : !qr, !torch.list<int> -> !q
  %kh = torch.aten.permute %kr, %order : !kr, !torch.list<int> -> !k
  %q = torch.operator "anychip.rotary"(%qh, %cos, %sin) : (!q, !k, !k) -> !q
  %k = torch.operator "anychip.rotary"(%kh, %cos, %sin) : (!k, !k, !k) -> !k
  %new = torch.operator "anychip.store_pages"(%k, %k, %cache, %i, %i, %i) : (!k, !k, !c, !i, !i, !i) -> !c
  %r = torch.operator "anychip.paged_attention"(%q, %new, %i, %i, %i, %spans, %f, %0, %f) : (!q, !c, !i, !i, !i, !s, !torch.float, !torch.int, !torch.float) -> !qr
  return %r : !qr
}
